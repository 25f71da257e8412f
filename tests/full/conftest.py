from hypothesis import settings

from tests.launch import CONTEXT

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")
CONTEXT.set_forkserver_preload(["tests.full.preload", "tests.preload"])
