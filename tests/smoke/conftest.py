import multiprocessing.forkserver

# The process that forks the ranks imports torch on the second core, while the tests are collected.
multiprocessing.forkserver.ensure_running()
