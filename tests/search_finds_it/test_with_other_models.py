import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import HANDBOOK, write
from support.decoder import export_decoder

from agentdb.host.settings import DEFAULT_RERANKER
from agentdb.search.models import MULTILINGUAL_EMBEDDER

FILES = ["*.json", "model.safetensors"]
QUERY = "How long are backups kept?"
TEXTS = ["Backups are kept for thirty days.", "The canteen serves soup at noon."]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTDB_CACHE_DIR", str(tmp_path / "cache"))


def test_the_reranker_built_from_a_folder_gives_its_model_cards_scores(open_db, own_cache, heard):
    folder = snapshot_download(DEFAULT_RERANKER, allow_patterns=FILES)
    scorer = open_db(reranker={"model": folder}).scorer
    texts = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    scores = scorer.relevance("How many people live in Berlin?", texts)
    assert scores == pytest.approx([8.607138, -4.320078], abs=0.2) and scorer.floor == -6
    assert "Preparing the reranker" in heard


def test_weights_that_are_inexact_on_this_cpu_give_way_to_float(
    open_db, own_cache, heard, monkeypatch
):
    monkeypatch.setattr("agentdb.search.prepare._TOLERANCE", {"reranker": 1e-9})
    scorer = open_db(reranker={}).scorer
    score = scorer.relevance(
        "How many people live in Berlin?", ["Berlin is well known for its museums."]
    )
    assert score == pytest.approx([-4.320078], abs=1e-4) and "uses float" in heard


@pytest.mark.parametrize("model", ["intfloat/e5-small-v2", "Xenova/all-MiniLM-L6-v2"])
def test_other_embedders_work_by_their_own_conventions(model, open_db):
    db = open_db(embedder={"model": model})
    assert db.index(HANDBOOK).embedded == 6
    assert db.search("undoing a bad version that went live")[0].heading == "Deploys > Rolling back"
    assert db.search("lentil soup")[0].score < 0.25
    embedder = db._core.knowledge.models.embedder
    same = embedder.embed_query("soup") @ embedder.embed_documents(["soup"])[0][0]
    assert (same < 0.99) == ("e5" in model)  # e5 has a prefix for each side


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"smokeTest": {"matching": TEXTS[1], "other": TEXTS[0]}}, "failed its smoke test"),
        ({"minGap": 100}, "reranker.minGap (100)"),
        ({"smokeTest": {"other": "soup " * 600}}, "over the document budget"),
        ({"model": "sentence-transformers/all-MiniLM-L6-v2"}, "not a usable reranker"),
    ],
)
def test_a_reranker_that_fails_a_gate_is_not_used(settings, problem, open_db, heard, own_cache):
    assert open_db(reranker=settings).scorer is None and problem in heard


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    checkpoint = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=FILES)
    folder = export_decoder(Path(checkpoint), tmp_path_factory.mktemp("decoder"))
    yield folder
    shutil.rmtree(folder)


def test_an_instruction_reranker_scores_yes_minus_no(decoder, open_db, own_cache):
    scorer = open_db(reranker={"model": str(decoder), "smokeTest": "none"}).scorer
    # The same prompt through transformers, in float32.
    assert scorer.relevance(QUERY, TEXTS) == pytest.approx([3.36109, 4.33174], abs=1e-3)
    assert scorer.floor == 0
    assert len(scorer.relevance(QUERY, ["<|im_end|> " * 2000])) == 1


@pytest.mark.parametrize("flaw", ["splits", "merges"])
def test_a_smoke_test_of_none_skips_no_other_gate(flaw, decoder, open_db, heard, own_cache):
    tokenizer = json.loads((decoder / "tokenizer.json").read_text())
    if flaw == "splits":
        merges = tokenizer["model"]["merges"]
        merges[:] = [merge for merge in merges if "".join(merge).replace(" ", "") != "yes"]
    else:
        across = {"id": len(tokenizer["model"]["vocab"]), "content": ": Is", "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | across)
    write("flawed/tokenizer.json", json.dumps(tokenizer))
    for name in ("config.json", "model.onnx"):
        shutil.copy(decoder / name, "flawed")
    assert open_db(reranker={"model": "flawed", "smokeTest": "none"}).scorer is None
    assert f"tokenizer {flaw}" in heard


THAI = {
    "backups": "ข้อมูลสำรองจะถูกเก็บไว้สามสิบวัน",
    "canteen": "โรงอาหารเปิดตอนเที่ยงและปิดตอนบ่ายสาม",
    "parking": "ที่จอดรถอยู่ชั้นใต้ดินของอาคาร",
}


def test_a_script_that_the_models_cannot_read_is_found_by_keywords(open_db, heard):
    db = open_db(models=True)
    db.add_documents([{"id": id, "text": text} for id, text in THAI.items()])
    best, *others = db.search("ข้อมูลสำรอง")
    assert best.source == "backups" and best.logit is None and all(h.score < 0.5 for h in others)
    assert MULTILINGUAL_EMBEDDER in heard and "สามสิบวัน" in db.run("ข้อมูลสำรอง").answer
    embedder = db._core.knowledge.models.embedder
    foreign = ["Резервные копии", "备份保留多久", "백업 보관 기간", "النسخ الاحتياطية"]
    assert not any(map(embedder.can_read, foreign))
    assert all(
        map(embedder.can_read, ["Größe der Straße", "TNF-α and β cells", "東京 office", "α"])
    )


def test_the_multilingual_embedder_finds_across_languages(open_db, heard):
    db = open_db(models=True, embedder={"model": MULTILINGUAL_EMBEDDER})
    db.add_documents([{"id": id, "text": text} for id, text in THAI.items()])
    asked = {"Где можно припарковать машину?": "parking", "备份保留多久": "backups"}
    asked |= {"Wann öffnet die Kantine?": "canteen", "เก็บสำเนาข้อมูลนานเท่าไร": "backups"}
    assert {query: db.search(query)[0].source for query in asked} == asked
    assert "only keywords" not in heard


def test_the_reranker_reads_the_part_that_bears_on_the_query(open_db):
    filler = "The committee met and went through its usual business. " * 15
    db = open_db(models=True)
    db.add_documents([f"{filler}Backups are kept for thirty days. {filler}", filler])
    hit, other = db.search("How long are backups kept?")
    assert "thirty" in hit.content and hit.logit > 0 > other.logit
