import gzip
import hashlib
import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from oneshot.data import list_datasets, load_dataset
from oneshot.data.datasets import ogb, ogb_reader
from oneshot.data.datasets.ogb_pickle import read_arrays
from oneshot.errors import OneshotError, OneshotWarning
from tests.support.graphs import write_small_biokg, write_small_wikikg2
from tests.support.ogb_layout import save_split

SAVE_OPTIONS = [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]


def load_with_torch(path):
    return torch.load(path, weights_only=False)


def create_archive(root, archive):
    """Packs the dataset in `root` into a zip archive with the layout of OGB's."""
    (root / "ogbl_wikikg2").rename(root / "wikikg-v2")
    return Path(shutil.make_archive(archive, "zip", root, "wikikg-v2"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_wikikg2_reads_numpy_1_pickles(tmp_path, options):
    splits = write_small_wikikg2(tmp_path, **options)
    file = tmp_path / "ogbl_wikikg2/split/time/test.pt"
    assert b"numpy.core.multiarray" in file.read_bytes()
    graph = load_dataset("ogbl-wikikg2", data_dir=tmp_path)
    assert all(np.array_equal(getattr(graph, name), triples) for name, triples in splits.items())
    assert graph.vocabulary.relations == ["P5", "P31", "P7"]
    assert graph.vocabulary.entities == [f"Q{i}" for i in range(400)]
    arrays = load_with_torch(file)
    negatives = graph.negatives["test"]
    assert np.array_equal(negatives, [arrays["tail_neg"], arrays["head_neg"]])
    assert isinstance(negatives, np.memmap)
    assert negatives.dtype == np.int32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert_types", [list, np.array, lambda names: list(np.array(names))])
def test_biokg_converts_type_local_ids(tmp_path, convert_types):
    splits = write_small_biokg(tmp_path)
    for file in (tmp_path / "ogbl_biokg/split/random").iterdir():
        arrays = load_with_torch(file)
        assert arrays["tail"].max() < 70
        save_split(file, arrays | {key: convert_types(arrays[key]) for key in ("head_type", "tail_type")})
    graph = load_dataset("ogbl-biokg", data_dir=tmp_path)
    assert all(np.array_equal(getattr(graph, name), triples) for name, triples in splits.items())
    assert graph.vocabulary.entities[29:31] == ["disease:029", "drug:000"]
    types = graph.entity_types
    assert np.all(types[graph.negatives["valid"]] == types[graph.valid[:, [2, 0]].T, None])


def test_duplicate_training_triple_is_dropped(tmp_path):
    splits = write_small_wikikg2(tmp_path)
    file = tmp_path / "ogbl_wikikg2/split/time/train.pt"
    save_split(file, {key: np.append(ids, ids[0]) for key, ids in read_arrays(file).items()})
    assert np.array_equal(load_dataset("ogbl-wikikg2", data_dir=tmp_path).train, splits["train"])


def test_conversion_is_cached_until_files_change(tmp_path, monkeypatch):
    write_small_wikikg2(tmp_path)
    calls = []
    read_ogb = ogb_reader.read_ogb
    monkeypatch.setattr(ogb_reader, "read_ogb", lambda *args: calls.append(1) or read_ogb(*args))
    load_dataset("ogbl-wikikg2", data_dir=tmp_path)
    moved = (tmp_path / "ogbl_wikikg2").rename(tmp_path / "wikikg-v2")
    assert [status.path for status in list_datasets(tmp_path) if status.path] == [moved]
    assert load_dataset("ogbl_wikikg2", data_dir=tmp_path).name == load_dataset(moved).name == "ogbl-wikikg2"
    assert len(calls) == 1
    os.utime(moved / "split/time/test.pt", (0, 0))
    load_dataset(moved)
    assert len(calls) == 2


def test_pickled_code_is_not_executed(tmp_path):
    class CodePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_small_wikikg2(tmp_path)
    save_split(tmp_path / "ogbl_wikikg2/split/time/valid.pt", {"relation": CodePayload()})
    with pytest.raises(OneshotError, match=r"valid\.pt .* references \w+\.mkdir"):
        load_dataset("ogbl-wikikg2", data_dir=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", SAVE_OPTIONS)
@pytest.mark.parametrize(
    "name", ["split/time/test.pt", "raw/num-node-list.csv.gz", "mapping/nodeidx2entityid.csv.gz"]
)
def test_truncated_file_is_reported(tmp_path, name, options):
    write_small_wikikg2(tmp_path, **options)
    file = tmp_path / "ogbl_wikikg2" / name
    original_bytes = file.read_bytes()
    for size in (0, 3, len(original_bytes) // 2, len(original_bytes) * 3 // 4):
        file.write_bytes(original_bytes[:size])
        with pytest.raises(OneshotError, match=rf"{file.name} is missing or damaged.* partial download"):
            load_dataset("ogbl-wikikg2", data_dir=tmp_path)
    file.write_bytes(original_bytes)
    assert load_dataset("ogbl-wikikg2", data_dir=tmp_path).num_entities == 400


def test_invalid_mapping_falls_back_to_numeric_names(tmp_path):
    write_small_wikikg2(tmp_path)
    (tmp_path / "ogbl_wikikg2/mapping/reltype2relid.csv.gz").write_bytes(gzip.compress(b"a,b\nP5,0\n"))
    graph = load_dataset("ogbl-wikikg2", data_dir=tmp_path)
    assert graph.vocabulary.relations == ["0", "1", "2"]
    assert "reltype2relid" in graph.notes[0]


def test_missing_split_file_is_reported(tmp_path):
    write_small_wikikg2(tmp_path)
    (tmp_path / "ogbl_wikikg2/split/time/train.pt").unlink()
    with pytest.raises(OneshotError, match=r"train\.pt is missing"):
        load_dataset("ogbl-wikikg2", data_dir=tmp_path)


def test_ids_outside_their_type_are_rejected(tmp_path):
    write_small_biokg(tmp_path)
    file = tmp_path / "ogbl_biokg/split/random/test.pt"
    arrays = read_arrays(file)
    arrays["head_neg"][3, 499] = 50
    save_split(file, arrays)
    with pytest.raises(OneshotError, match="head_neg ids must be within the entity counts"):
        load_dataset("ogbl-biokg", data_dir=tmp_path)


def test_archive_is_downloaded_once_with_progress(tmp_path, server_url, monkeypatch):
    splits = write_small_wikikg2(tmp_path)
    progress_calls = []
    archive = create_archive(tmp_path, tmp_path / "server/wikikg-v2")
    monkeypatch.setattr(ogb, "BASE_URL", server_url)
    (tmp_path / "data/ogbl_wikikg2").mkdir(parents=True)  # As the ogb package leaves it when interrupted.
    graph = load_dataset(
        "ogbl-wikikg2", data_dir=tmp_path / "data", progress=lambda *args: progress_calls.append(args)
    )
    assert np.array_equal(graph.test, splits["test"])
    assert ("wikikg-v2.zip", archive.stat().st_size, archive.stat().st_size) in progress_calls
    assert [path.name for path in (tmp_path / "data").glob("[!.]*")] == ["ogbl_wikikg2"]
    archive.unlink()
    assert load_dataset("ogbl-wikikg2", data_dir=tmp_path / "data").num_entities == 400


def test_local_archive_is_used_unless_corrupt(tmp_path):
    write_small_wikikg2(tmp_path)
    archive = create_archive(tmp_path, tmp_path / "data/wikikg-v2")
    original_bytes = archive.read_bytes()
    with zipfile.ZipFile(archive) as zip_file:
        offset = zip_file.getinfo("wikikg-v2/split/time/test.pt").header_offset + 5000
    for corrupt_bytes in (
        original_bytes[: len(original_bytes) // 2],
        original_bytes[:offset] + bytes(100) + original_bytes[offset + 100 :],
    ):
        archive.write_bytes(corrupt_bytes)
        with pytest.raises(OneshotError, match="damaged or partial download"):
            load_dataset("ogbl-wikikg2", data_dir=archive.parent)
        assert not (archive.parent / "ogbl_wikikg2").exists()
    archive.write_bytes(original_bytes)
    assert load_dataset("ogbl-wikikg2", data_dir=archive.parent).num_entities == 400
    assert archive.exists()


def test_unexpected_archive_hash_only_warns(tmp_path, monkeypatch, recwarn):
    splits = write_small_biokg(tmp_path)
    (tmp_path / "ogbl_biokg").rename(tmp_path / "biokg")
    archive = Path(shutil.make_archive(tmp_path / "data/biokg", "zip", tmp_path, "biokg"))
    load_dataset("ogbl-biokg", data_dir=archive.parent)
    assert "biokg.zip does not have the SHA-256 f20b9c44" in str(recwarn.pop(OneshotWarning).message)

    shutil.rmtree(archive.parent / "ogbl_biokg")
    archive_hash = hashlib.sha256(archive.read_bytes()).hexdigest()
    spec = replace(ogb.OGB_DATASETS["ogbl-biokg"], archive_hash=archive_hash)
    monkeypatch.setitem(ogb.OGB_DATASETS, "ogbl-biokg", spec)
    assert np.array_equal(load_dataset("ogbl-biokg", data_dir=archive.parent).test, splits["test"])
    assert OneshotWarning not in [warning.category for warning in recwarn]


def test_conversion_reports_insufficient_memory(tmp_path, monkeypatch):
    write_small_wikikg2(tmp_path)
    monkeypatch.setattr(ogb, "get_available_memory", lambda: SimpleNamespace(num_bytes=1))
    with pytest.raises(OneshotError, match=r"conversion of ogbl-wikikg2 needs about .* GB are free"):
        load_dataset("ogbl-wikikg2", data_dir=tmp_path)
