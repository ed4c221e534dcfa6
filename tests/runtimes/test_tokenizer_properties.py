"""Each tokenizer property passes on a correct adapter, and fails on one with a matching planted fault."""

import pytest
from fakes.models import write_model
from support import judge, session

PLANTED = {
    "roundtrip.text": ["eats tabs", "strips around special", "cleans up", "cannot load"],
    "roundtrip.every_id": ["undecodable id", "invents text"],
    "roundtrip.stream": ["streams id by id", "streams only at the end"],
    "roundtrip.long_runs": ["quadratic", "cuts long text", "refuses long text"],
    "agreement.encode": ["folds a rare letter", "strips around special", "batch drops empty"],
    "agreement.decode": ["eats tabs"],
    "agreement.save_load": ["forgets after reload", "cannot reload"],
    "special.ids": ["second id", "counts only bytes"],
    "special.stable": ["misses special after newline", "always parses", "skips lookalikes"],
    "special.bos": ["no bos on empty text", "two bos in chat"],
    "special.stop": ["runs past the turn", "stops on one id", "stops on all"],
    "pad.no_collision": ["pad is text", "pad out of range"],
    "chat.agrees": ["drops system"],
    "chat.prefix": ["forgets old turns"],
}


@pytest.fixture(scope="module")
def fake():
    with session("tokenizer") as running:
        yield running


def test_a_healthy_adapter_passes_every_property(fake, tmp_path):
    model = write_model(tmp_path)
    results = {id: judge(fake, model, "fake", id) for id in PLANTED}
    assert {id: result.status for id, result in results.items()} == dict.fromkeys(PLANTED, "pass")
    assert all(result.cases > 0 for result in results.values())


@pytest.mark.parametrize(("property", "fault"), [(id, fault) for id in PLANTED for fault in PLANTED[id]])
def test_a_planted_fault_fails(fake, tmp_path, property, fault):
    result = judge(fake, write_model(tmp_path, fault), "fake", property)
    assert result.status == "fail", result.reason


@pytest.mark.parametrize(
    ("property", "fault", "smallest"),
    [
        ("roundtrip.text", "eats tabs", "\t"),
        ("roundtrip.every_id", "undecodable id", [301]),
        ("agreement.encode", "folds a rare letter", "\u01fb"),
        ("special.stable", "misses special after newline", "\n<|bos|>"),
    ],
)
def test_a_finding_has_the_smallest_input(fake, tmp_path, property, fault, smallest):
    result = judge(fake, write_model(tmp_path, fault), "fake", property)
    assert result.findings[0].input == smallest


@pytest.mark.parametrize(
    ("property", "fault", "words"),
    [
        ("roundtrip.long_runs", "quadratic", "Encoding time is not linear on a long run of"),
        ("roundtrip.long_runs", "cuts long text", "times is encoded to different ids"),
        ("special.ids", "second id", "<|end|> has id 3 in the model's files, but id 4"),
        ("special.stable", "always parses", "Expected none, got '<|bos|>'."),
        ("special.bos", "two bos in chat", "begins with 2 <|bos|> tokens"),
        ("chat.prefix", "forgets old turns", "is not a prefix of the next turn's prompt"),
    ],
)
def test_a_summary_says_what_differs(fake, tmp_path, property, fault, words):
    result = judge(fake, write_model(tmp_path, fault), "fake", property)
    assert words in result.findings[0].summary


def test_a_long_run_is_shrunk_to_the_length_where_it_breaks(fake, tmp_path):
    [finding] = judge(fake, write_model(tmp_path, "cuts long text"), "fake", "roundtrip.long_runs").findings
    assert 4000 < finding.input["times"] < 4050


def test_clean_up_tokenization_spaces_is_only_a_warning(fake, tmp_path):
    model = write_model(tmp_path, "cleans up", clean_up_tokenization_spaces=True)
    result = judge(fake, model, "fake", "roundtrip.text")
    assert (result.status, result.findings[0].input) == ("warn", " .")


def test_a_fallback_to_eos_as_the_pad_is_a_warning(fake, tmp_path):
    assert judge(fake, write_model(tmp_path, "pad is eos"), "fake", "pad.no_collision").status == "warn"


def test_a_bad_pad_in_the_files_is_not_blamed_on_the_runtime(fake, tmp_path):
    model = write_model(tmp_path, "pad is text", pad_token="!")
    assert judge(fake, model, "fake", "pad.no_collision").status == "unsupported"
    assert judge(fake, model, "files", "pad.no_collision").status == "fail"


def test_a_model_that_does_not_load_is_one_finding(fake, tmp_path):
    result = judge(fake, write_model(tmp_path, "cannot load"), "fake", "agreement.encode")
    assert (result.status, result.findings) == ("error", [])
    assert "not to my taste" in result.reason and "see roundtrip.text" in result.reason


def test_a_runtime_must_keep_the_pad_that_the_files_declare(fake, tmp_path):
    assert (
        judge(fake, write_model(tmp_path / "a", "no pad"), "fake", "pad.no_collision").status == "unsupported"
    )
    model = write_model(tmp_path / "b", "no pad", pad_token="<|pad|>")
    assert judge(fake, model, "fake", "pad.no_collision").status == "fail"
