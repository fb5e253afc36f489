"""A model in the store needs nothing else, and changes only when its user says so."""

import json
import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cism_core import (
    Engine,
    EngineOptions,
    LoadOptions,
    ModelError,
    find_prepared,
    list_prepared,
    open_checkpoint,
    prepare_folder,
)
from cism_core.cache.block_files import BlockFiles
from cism_core.engine.load_plan import plan_load
from cism_core.store import catalog, loading
from tests import tiny
from tests.reference import adapters
from tests.store.using import NEXT, OTHER, answer, edit_manifest, listed, load, served, small, stages
from tests.tiny.hub import COMMIT, SMALL, publish

PROMPT = list(range(40))


@pytest.fixture
def snapshot(hub):
    return publish("llama", hub, **SMALL)


def test_packing_and_calibrating_happen_once(snapshot):
    assert stages("tiny/llama", "hybrid-int4") == {"calibrating", "packing"}
    assert not stages("tiny/llama", "hybrid-int4")


def test_a_model_stays_at_its_commit_until_it_is_prepared_again(cism, hub, snapshot):
    before, at_4_bits = answer("tiny/llama"), answer(snapshot, "hybrid-int4", save_packed=False)
    with load("tiny/llama") as engine:
        newer = answer(publish("llama", hub, commit=NEXT, **OTHER), save_packed=False)
        assert answer("tiny/llama") == served()["tiny/llama"][1] == before != newer
        assert answer("tiny/llama", "hybrid-int4") == at_4_bits
        assert {model.commit for model in list_prepared()} == {COMMIT} and not engine.files_changed()
        cism("prepare", "llama")
        assert engine.files_changed()
    assert answer("tiny/llama") == newer
    assert listed() == [("tiny/llama", "hybrid-int4", "outdated"), ("tiny/llama", "int8", "ready")]
    assert answer("tiny/llama", "hybrid-int4") != at_4_bits
    assert len(list(Path(list_prepared()[0].path).parent.iterdir())) == 3  # the record, and two copies


def test_a_revision_has_its_own_entry(hub, snapshot):
    old = answer("tiny/llama", revision=COMMIT)
    publish("llama", hub, commit=NEXT, **OTHER)
    assert answer("tiny/llama") == served()["tiny/llama"][1] != old == answer("llama", revision=COMMIT)
    assert [model.revision for model in find_prepared("llama")] == [None, COMMIT]


def test_a_model_runs_without_its_download_and_the_list_says_what_that_frees(cism, hub, snapshot):
    expected, size = (
        answer("tiny/llama", "hybrid-int4"),
        sum(path.stat().st_size for path in snapshot.iterdir()),
    )
    (row,) = json.loads(cism("list", "--json"))
    assert (row["download_bytes"], row["needs_source"]) == (size, False)
    assert row["disk_bytes"] == sum(path.stat().st_size for path in Path(row["path"]).iterdir())
    assert cism("list").splitlines()[1].split()[:6] == ["tiny/llama", "hybrid-int4", "0.1", "MB", "0.1", "MB"]
    shutil.rmtree(hub)
    assert listed() == [("tiny/llama", "hybrid-int4", "ready")] and not list_prepared()[0].download_bytes
    assert answer("tiny/llama") == answer("LLaMA", "hybrid-int4") == served()["tiny/llama"][1] == expected
    assert "tiny/llama: llama" in cism("info", "llama")
    prepare_folder(open_checkpoint("llama"), "out")
    cism("prepare", "llama", "--output", "out")
    assert answer("out") == expected


@pytest.mark.parametrize("kind", ["adapter", "gemma4"])
def test_a_model_runs_without_its_folder(tmp_path, kind):
    root = tmp_path / "mine"
    folder = adapters.build("resized", root) if kind == "adapter" else tiny.build(kind, root / kind)
    expected = answer(folder)
    shutil.rmtree(root)
    assert (
        answer(folder) == answer(str(folder)) == answer(folder.name) == served()[folder.name][1] == expected
    )


def test_new_weights_with_the_old_size_and_time_are_the_new_model(tmp_path):
    path = small(tmp_path / "model") / "model.safetensors"
    before, status = answer(path.parent), path.stat()
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert listed() == [("model", "int8", "outdated")]
    assert answer(path.parent) != before
    assert listed() == [("model", "int8", "ready")]


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_weights_that_are_replaced_while_they_are_packed_are_an_error(tmp_path, precision):
    path = small(tmp_path / "model") / "model.safetensors"
    data = path.read_bytes()
    with pytest.raises(ModelError, match="changed while it was packed"):
        load(path.parent, precision, progress=lambda *_: path.write_bytes(data[:-200] + bytes(200)))
    assert listed() == []


def test_two_folders_of_one_name_both_stay_reachable_and_neither_name_moves(cism, tmp_path):
    first, second = small(tmp_path / "run1/final"), small(tmp_path / "run2/final", **OTHER)
    assert "Prepared final at" in cism("prepare", "run1/final")
    assert "Prepared run2-final at" in cism("prepare", "run2/final")
    expected = {"final": ("int8", answer(first)), "run2-final": ("int8", answer(second))}
    assert served() == expected and answer("final") == expected["final"][1] != answer("run2-final")
    cism("rm", "final")
    cism("prepare", "run2/final")
    assert served().keys() == {"run2-final"}


def test_a_folder_does_not_take_the_short_name_of_a_download(hub, snapshot, tmp_path):
    expected = answer("LLaMA")
    answer(small(tmp_path / "mine/llama", **OTHER))
    assert answer("llama") == expected and served().keys() == {"mine-llama", "tiny/llama"}
    publish("llama", hub, "other/llama")
    answer("other/llama")
    for find in (find_prepared, open_checkpoint):
        with pytest.raises(ModelError, match="could be other/llama or tiny/llama"):
            find("llama")
    assert find_prepared("lama") == find_prepared("third/llama") == []


def test_a_model_with_a_name_of_its_own_stays_as_it_was(cism, tmp_path):
    folder, other = small(tmp_path / "run"), small(tmp_path / "other", **OTHER)
    before, others = answer(folder, "hybrid-int4", save_packed=False), answer(other, save_packed=False)
    cism("prepare", "run", "--name", "best", "--precision", "hybrid-int4")
    small(folder, rope_theta=50.0)
    assert answer("best") == before and served() == {"best": ("hybrid-int4", before)}
    with pytest.raises(ModelError, match="has changed since"):
        load("best", "int8")
    assert "--force" in cism("prepare", "other", "--name", "Best", status=1)
    assert "cannot be a name" in cism("prepare", "other", "--name", "../up", status=1)
    cism("prepare", "other", "--name", "best", "--force")
    assert served() == {"best": ("int8", others)} and listed() == [("best", "int8", "ready")]


@pytest.mark.parametrize("name", [None, "best"])
def test_a_slow_load_does_not_undo_a_prepare(cism, hub, snapshot, name):
    def prepare():
        cism("prepare", "run", "--name", name) if name else cism("prepare", "tiny/llama")

    small(Path("run"))
    prepare()
    plan = plan_load(name or "tiny/llama", LoadOptions(threads=1), EngineOptions(kv_cache_mb=1))
    engine = Engine(plan, keep="nothing")
    newer = answer(small(Path("run"), **OTHER), save_packed=False)
    publish("llama", hub, commit=NEXT, **OTHER)
    prepare()
    loading.keep_in_store(plan.model, None, None, chosen=True)  # what that load does last
    assert answer(name or "tiny/llama") == newer and engine.files_changed()


def test_a_name_that_is_taken_by_force_loses_no_model(cism, tmp_path):
    old, new = (
        answer(small(tmp_path / "run1/final")),
        answer(small(tmp_path / "b", **OTHER), save_packed=False),
    )
    assert "--force" in cism("prepare", "b", "--name", "final", status=1)
    cism("prepare", "b", "--name", "final", "--force")
    assert served() == {"final": ("int8", new), "run1-final": ("int8", old)}


def test_only_what_the_user_chose_decides_the_precision(cism, snapshot):
    def precision():
        return served()["tiny/llama"][0]

    load("tiny/llama", "fp32", draft_model="tiny/llama", save_packed=False).close()
    assert listed() == []
    with load(small(Path("big")), draft_model="tiny/llama"):
        assert [model.precision for model in find_prepared("tiny/llama")] == ["hybrid-int4"]
    assert precision() == "int8"
    cism("rm", "tiny/llama")
    cism("prepare", "tiny/llama", "--precision", "hybrid-int4")
    answer("tiny/llama", "hybrid-fp4")
    assert precision() == "hybrid-int4"
    cism("prepare", "tiny/llama", "--precision", "hybrid-fp4")
    assert precision() == "hybrid-fp4"


def test_a_model_that_was_loaded_at_fp32_stays_in_the_library(cism, hub, snapshot):
    expected = answer("tiny/llama", "fp32")
    publish("llama", hub, commit=NEXT, **OTHER)
    assert served() == {"tiny/llama": ("fp32", expected)}
    assert "needs its original" in cism("list")
    cism("prepare", "tiny/llama", "--precision", "fp32")
    shutil.rmtree(hub)
    assert served()["tiny/llama"][0] == "fp32"


@pytest.mark.parametrize("name", ["packed.weights", "cism.json", "tokenizer.json", "../model.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 64]) + data[-8:],
        lambda data: b"[" * 400_000,
    ],
    ids=["empty", "one bit", "deep JSON"],
)
def test_a_damaged_copy_is_made_again(snapshot, name, damage):
    expected, path = answer("tiny/llama"), Path(list_prepared()[0].path, name)
    path.write_bytes(damage(path.read_bytes()))
    assert answer("tiny/llama") == expected
    assert not stages("tiny/llama") and listed() == [("tiny/llama", "int8", "ready")]


def test_a_damaged_copy_with_no_original_is_an_error_and_is_left_alone(hub, snapshot):
    answer("tiny/llama")
    path = Path(list_prepared()[0].path, "packed.weights")
    path.write_bytes(bytes(path.stat().st_size))
    shutil.rmtree(hub)
    with pytest.raises(ModelError, match=r"packed\.weights is damaged"):
        load("tiny/llama", local_files_only=True)
    assert path.exists()


def test_an_entry_of_a_later_release_is_not_written_over(snapshot, caplog):
    expected, path = answer("tiny/llama"), Path(list_prepared()[0].path).with_name("model.json")
    later = json.dumps(json.loads(path.read_text()) | {"version": 2})
    path.write_text(later)
    answer("tiny/llama", "hybrid-int4")
    assert path.read_text() == later and "later release" in caplog.text and answer("tiny/llama") == expected


def test_a_store_that_cannot_be_written_only_costs_time(cism, snapshot, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way, which stops even root")
    expected = answer("tiny/llama")
    assert "Cannot keep the packed weights" in caplog.text
    assert "CISM_CACHE_DIR" in cism("prepare", "tiny/llama", status=1)
    cism("prepare", "tiny/llama", "--output", "out")
    assert answer("out") == expected


def test_a_full_disk_leaves_no_part_of_a_copy(tiny_llama, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        expected = answer(tiny_llama)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()] == ["model.json"]
    assert answer(tiny_llama) == expected


def test_loads_at_the_same_time_leave_one_whole_copy(tiny_llama):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(answer, [tiny_llama] * 4))) == 1
    assert listed() == [("tiny-llama", "int8", "ready")] and not stages(tiny_llama)


def test_a_folder_whose_path_is_not_utf8_is_kept(cism, tmp_path):
    folder = small(tmp_path / os.fsdecode(b"caf\xe9") / "model")
    assert stages(folder) and not stages(folder)
    assert json.loads(cism("list", "--json"))[0]["source"] == str(folder)


def cached_tokens(model, precision=None):
    with load(model, precision, prompt_cache_dir="saved") as engine:
        return engine.generate(PROMPT, 1).request.usage.cached_tokens


def test_rm_takes_one_models_copies_and_prompts_and_nothing_else(cism, snapshot, tmp_path):
    other = tiny.build("llama", tmp_path / "elsewhere/llama-2")
    for model, precision in (("tiny/llama", "int8"), ("tiny/llama", "fp32"), (other, "int8")):
        assert cached_tokens(model, precision) == 0
    foreign = [tmp_path / "cache/tiny--llama-notes.weights", Path("saved/blocks/mine.kv")]
    for path in foreign:
        path.write_text("not ours")

    with load("tiny/llama") as engine:
        before = engine.logits(PROMPT).tobytes()
        said = cism("rm", "llama")
        assert engine.logits(PROMPT).tobytes() == before
    assert said.count("Removed") == 3 and "hf cache rm model/tiny/llama" in said
    assert listed() == [("llama-2", "int8", "ready")] and all(path.exists() for path in (*foreign, snapshot))
    assert "no packed weights" in cism("rm", "tiny/llama", status=1)
    assert [cached_tokens(other), cached_tokens("tiny/llama"), cached_tokens("tiny/llama", "fp32")] == [
        32,
        0,
        0,
    ]


def test_rm_takes_a_folder_that_is_there_or_gone_or_the_path_of_one_precision(cism, tmp_path):
    folders = [small(tmp_path / place / "llama") for place in "abc"]
    for folder in folders:
        answer(folder)
    answer(folders[1], "hybrid-int4")
    shutil.rmtree(folders[2])
    for name in ("a/llama/", find_prepared("b-llama")[1].path, "c/llama"):
        cism("rm", name)
    assert listed() == [("b-llama", "hybrid-int4", "ready")] and (folders[0] / "model.safetensors").exists()


def test_a_model_that_is_removed_during_a_listing_hides_no_other(cism, snapshot, tmp_path, monkeypatch):
    for model in (small(tmp_path / "a"), "tiny/llama"):
        answer(model)
    read_text, removed = Path.read_bytes, []

    def remove_first(path):
        if path.name == "model.json" and not removed:
            removed.append(path)
            catalog.remove_model("a")
        return read_text(path)

    monkeypatch.setattr(Path, "read_bytes", remove_first)
    assert served().keys() == {"tiny/llama"} and removed


@pytest.mark.parametrize("slow", ["draft model", "prompt cache"])
def test_slow_work_on_disk_holds_no_lock_of_the_core(tiny_llama, monkeypatch, slow):
    entered, finish = threading.Event(), threading.Event()
    owner, name = (loading, "fill_weights") if slow == "draft model" else (BlockFiles, "has")
    engine, original = load(tiny_llama, prompt_cache_dir="saved"), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (entered.set(), finish.wait(30), original(*given))[2])
    with ThreadPoolExecutor(2) as pool:
        if slow == "draft model":
            work = pool.submit(engine.configure, draft_model=str(tiny_llama))
        else:
            work = pool.submit(engine.generate, PROMPT, 1)
        assert entered.wait(30)
        try:
            assert pool.submit(engine.generate, [5, 6], 2, ignore_eos=True).result(20).completion_tokens == 2
        finally:
            finish.set()
        work.result()


def test_a_copy_in_a_format_that_this_build_lacks_is_made_again(cism, tmp_path):
    def change(manifest):
        manifest["layout"]["tensors"]["0.query"]["format"] = "int3"

    folder = small(tmp_path / "mine")
    expected = answer(folder)
    cism("prepare", folder, "--output", "out")
    edit_manifest(Path(list_prepared()[0].path), change)
    assert listed() == [("mine", "int8", "outdated")] and list_prepared()[0].needs_source
    assert answer(folder) == expected
    assert listed() == [("mine", "int8", "ready")] and not stages(folder)

    edit_manifest(tmp_path / "out", change)
    with pytest.raises(ModelError, match=r"another version of CISM wrote cism\.json .*int3"):
        load("out")
