"""Whatever a bucket file or a manifest holds, the result is right or our own error."""

import contextlib
import csv
import io
import json

from hypothesis import given
from hypothesis import strategies as st

from data.buckets import read_buckets
from data.formats.manifest import read_manifest
from models.runtime.console import InputError
from tests.datasets import make, pairs

KEYS = st.sampled_from(["240p", "32x48", "0x1", "16", "1", "2s", "-1", "²", "bucket_config"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
)
BUCKET_FILES = st.dictionaries(KEYS, st.dictionaries(KEYS, VALUES, max_size=2), max_size=2) | VALUES


@given(
    st.binary(max_size=40)
    | BUCKET_FILES.map(lambda v: json.dumps(v).encode())
    | BUCKET_FILES.map(lambda v: f"bucket_config={v}".encode())
)
def test_any_bytes_give_buckets_or_our_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "buckets"
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        assert all(bucket.batch_size >= 1 and 0 <= bucket.keep <= 1 for bucket in read_buckets(path))


CAPTIONS = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;|'), max_size=30)


@given(
    st.lists(CAPTIONS, min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, captions, separator, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [("path", "text"), *((f"{i}.gif", c) for i, c in enumerate(captions))]
    )
    path = make(tmp_path_factory.getbasetemp(), {"written.csv": text.getvalue().encode(encoding)}) / "written.csv"
    assert pairs(path) == [(f"{i}.gif", caption.strip()) for i, caption in enumerate(captions)]


PIECES = st.sampled_from(
    ['"path"', "path", "text", "a.gif", "height", "1e999", "null", "NaN", "\\ud800", *'{}[]:,;"\n\0 ']
)
NONSENSE = st.binary(max_size=60) | st.lists(PIECES, max_size=25).map(lambda pieces: "".join(pieces).encode())


@given(NONSENSE, st.sampled_from([".csv", ".json", ".jsonl", ".parquet"]))
def test_any_bytes_give_rows_or_our_error(tmp_path_factory, content, suffix):
    with contextlib.suppress(InputError):
        rows = list(read_manifest(make(tmp_path_factory.getbasetemp(), {f"m{suffix}": content}) / f"m{suffix}"))
        assert all(isinstance(row.caption, str) for row in rows)
