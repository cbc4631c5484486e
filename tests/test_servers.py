"""What real servers send when they fail, and what they bill, against a scripted one."""

import threading
import time
from collections import Counter

import pytest
import torch
from PIL import Image

import mcbm
from mcbm.annotators.llm.budget import Budget, Price
from mcbm.annotators.llm.chat import LogitAnnotator
from mcbm.annotators.llm.client import Client
from mcbm.annotators.llm.prompts import Picture, Request
from mcbm.annotators.llm.replies import read_name
from mcbm.annotators.llm.server import Server
from mcbm.annotators.respondent import Question
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import DataSettings, LlmSettings
from mcbm.data.dataset import load_dataset
from mcbm.store.answers import Answer, AnswerStore
from mcbm.store.records import key
from tests.support.server import colour_of, completion, failure

GOOD = completion("red paint")


def question(number=0, area=25):
    picture = Picture(number, lambda: Image.new("RGB", (area, 1)), area)
    return Request([f"Name the feature {number}.", picture], read_name)


@pytest.fixture
def command(server, tmp_path):
    """Return a client such as each new command makes."""

    def client(model="scripted", budget=None, **llm):
        settings = LlmSettings(**llm)
        money = Budget(AnswerStore(tmp_path / "answers.sqlite"), budget)
        return Client(Server(model, server.url, settings), money, Price(2, 8), settings)

    return client


def with_200(code, message):
    return 200, failure(code, message, code=code)[1]


SAFETY = "Your input image may contain content that is not allowed by our safety system."
MIDWAY = {"finish_reason": "error", "message": {"content": "re"}, "error": {"code": 502}}
SERVER_FAULTS = [
    ("timed out", 2, lambda: time.sleep(0.3)),
    ("server error", 2, lambda: with_200(502, "Provider returned error")),
    ("server error", 2, lambda: (200, {"choices": [MIDWAY]})),
    ("server error", 2, lambda: (200, b"<html>")),
    ("filtered", 1, lambda: failure(400, SAFETY, "invalid_request_error")),
    ("filtered", 1, lambda: failure(400, "x" * 400, code="content_filter")),
    ("filtered", 1, lambda: failure(400, "Bad image", code="data_inspection_failed")),
    ("filtered", 1, lambda: failure(403, "The model requires moderation", code=403)),
    ("filtered", 1, lambda: with_200(400, "PROHIBITED_CONTENT")),
]


@pytest.mark.parametrize(("fault", "tries", "reply"), SERVER_FAULTS)
def test_a_servers_fault_is_counted_and_asked_again_by_the_next_command(
    fault, tries, reply, command, server
):
    server.script = lambda call: reply() if "1" in call.text else GOOD
    client = command(attempts=2, timeout=0.2 if fault == "timed out" else 60)
    assert client.ask([question(1)], "") == [None] and client.unanswered == {fault: 1}
    assert fault == "timed out" or len(server.calls) == tries
    server.script = lambda _: GOOD
    assert command(attempts=2).ask([question(1)], "") == ["red paint"]


def test_a_reached_output_limit_is_a_cut_off_reply_until_the_limit_is_raised(command, server):
    reached = "Could not finish the message because max_tokens or model output limit was reached."
    server.script = lambda call: failure(400, reached) if call.body["max_tokens"] < 999 else GOOD
    for client in (command(), command()):
        assert client.ask([question()], "") == [None] and client.unanswered == {"cut off": 1}
    assert len(server.calls) == 3
    assert command(max_tokens=999).ask([question()], "") == ["red paint"]


@pytest.mark.parametrize("fault", ["timed out", "malformed"])
def test_a_servers_fault_that_the_first_release_stored_is_not_final(fault, command, server):
    old = command(attempts=1)
    good = key(old.identity, question().identity)
    old.budget.store.put(key(good, 0, old.backend.host, 256), Answer("", fault, usd=0.01))
    server.script = lambda _: completion("")
    for client in (command(attempts=1), command(attempts=1)):
        assert client.ask([question()], "") == [None] and client.budget.store.round == 1
    assert len(server.calls) == 1  # The model's own empty reply is final.


@pytest.mark.slow
def test_the_same_fit_asks_again_only_what_an_outage_lost(photos, quick, server, tmp_path):
    settings = quick | {"annotator": "openai:scripted", "base_url": server.url, "controls": False}
    settings |= {"out": tmp_path / "run", "questions": {"samples": 10, "references": 1}}
    server.script = lambda call: with_200(502, "Down") if '"red paint"' in call.text else None
    first = mcbm.fit(photos, **settings)
    lost = {call.identity for call in server.calls if '"red paint"' in call.text}
    assert first.metrics["unanswered"] == {"server error": len(lost)}
    assert mcbm.estimate(photos, **settings)["calls"] == len(lost)
    server.script, server.calls = lambda _: None, []
    second = mcbm.fit(photos, **settings)
    assert "red paint" in set(second.concepts) - set(first.concepts)
    assert Counter(call.identity for call in server.calls) == dict.fromkeys(lost, 1)
    assert not second.metrics["unanswered"]


def test_a_long_outage_stops_the_run(command, server):
    server.script = lambda call: GOOD if " 0." in call.text else with_200(502, "Down")
    with pytest.raises(mcbm.McbmError, match="20 questions in a row"):
        command(attempts=1).ask([question(n) for n in range(60)], "")


@pytest.mark.parametrize(
    "hiccup",
    [
        failure(503, "No provisioned capacity supports this image model right now"),
        failure(500, "llama-vision does not answer"),
        with_200(429, "Rate-limited upstream"),
    ],
)
def test_an_outage_is_waited_out_whatever_its_words(hiccup, command, server):
    server.script = lambda _: hiccup if len(server.calls) < 3 else GOOD
    assert command("llama-vision", attempts=1).ask([question()], "") == ["red paint"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (failure(500, "image input is not supported - hint: provide the mmproj"), "with vision"),
        (failure(400, "Invalid revision"), "Check the model's name"),
        (failure(403, "Blocked for behavior that may violate our content policy"), "refused the"),
        (with_200(402, "Insufficient funds"), "quota"),
    ],
)
def test_what_cannot_pass_stops_at_once(reply, cause, command, server):
    server.script = lambda _: reply
    with pytest.raises(mcbm.McbmError, match=cause):
        command().ask([question()], "")
    assert len(server.calls) == 1


@pytest.mark.parametrize("effort", [None, "low"])
@pytest.mark.parametrize("taken", ["max_tokens", "max_completion_tokens"])
def test_the_length_goes_in_the_one_field_that_the_server_takes(taken, effort, command, server):
    def fields(call):
        return {name: value for name, value in call.body.items() if name.startswith("max_")}

    wrong = failure(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    server.script = lambda call: GOOD if fields(call) == {taken: 256} else wrong
    assert all(command(reasoning_effort=effort).ask([question(0), question(1)], ""))
    assert len(server.calls) == 2 + (taken != "max_tokens")


def billing(**usage):
    return 200, GOOD[1] | {"usage": {"prompt_tokens": 1000, "completion_tokens": 10} | usage}


def thought(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


@pytest.mark.parametrize(
    ("usage", "as_input", "output"),
    [
        ({"prompt_tokens_details": {"cache_write_tokens": 800}}, 1200, 10),
        ({"cache_creation_input_tokens": 400, "prompt_tokens_details": None}, 1100, 10),
        ({"total_tokens": 1210}, 1000, 210),
        (thought(200), 1000, 210),
        ({"completion_tokens": 210, "total_tokens": 1210, **thought(200)}, 1000, 210),
    ],
)
def test_cache_writes_and_hidden_reasoning_are_billed(usage, as_input, output, command, server):
    server.script, client = lambda _: billing(**usage), command()
    client.ask([question()], "")
    totals = client.budget.store.totals()
    assert totals["output_tokens"] == output
    assert totals["usd"] == pytest.approx((2 * as_input + 8 * output) / 1e6)


@pytest.mark.parametrize("per_cell", [60, 1020])
def test_the_budget_holds_whatever_a_picture_costs(per_cell, command, server):
    def tokens(call):
        return 20 + per_cell * call.images[0].width

    def script(call):
        written = {"cache_write_tokens": tokens(call)}
        return billing(prompt_tokens=tokens(call), prompt_tokens_details=written)

    server.script = script
    for budget in (0.005, 0.02, 0.16, 0.3):
        client = command(budget=budget, concurrency=8)
        with pytest.raises(mcbm.McbmError, match="larger --budget") as stop:
            client.ask([question(n, area=4 if n < 2 else 25) for n in range(400)], "")
        assert sum(2.5 * tokens(call) + 80 for call in server.calls) / 1e6 <= budget
        assert ("--llm.image-tokens" in str(stop.value)) == (not server.calls)
    assert client.budget.spent > 0.7 * budget


def test_an_estimate_uses_the_models_own_figure_and_says_when_it_guesses(command, server):
    def plan(*arguments, **llm):
        cost = command(*arguments, **llm).cost([question(0), question(1)])
        return cost.input_tokens // cost.calls - 12, cost.guessed_calls

    assert plan("openai/gpt-4o-mini-2024-07-18") == (2833 + 4 * 5667, 0)
    assert plan("gpt-4.1") == (85 + 4 * 170, 0)
    assert plan("gpt-4.1", reasoning_effort="high") == plan() == (765, 2)
    assert plan(image_tokens=1600) == (1600, 0)
    server.script = lambda _: billing(prompt_tokens=5012)
    command().ask([question(0)], "")
    assert plan() == (5000, 0)


@pytest.mark.parametrize(("lean", "wanted"), [(0, "red"), (6, "red"), (0, "pink"), (6, "pink")])
def test_a_local_model_finds_a_concept_as_often_as_it_is_there(lean, wanted, photos, tmp_path):
    class Leaning:
        model, host, stopping = "local", "here", threading.Event()

        def complete(self, request):
            photo = request.parts[-2].draw()
            seen, noise = colour_of(photo), photo.getpixel((0, 0))[0] % 7 / 7
            return Answer(repr(lean + (3 if seen == wanted else -3 if seen else -2) + noise))

    dataset = load_dataset(photos, DataSettings(), 0)
    money = Budget(AnswerStore(tmp_path / "answers.sqlite"), None)
    client, rows = Client(Leaning(), money, Price(0, 0), LlmSettings()), torch.arange(0, 108, 4)
    annotator = LogitAnnotator(client, dataset.photos, Preprocess(), None)
    answer, none = annotator.answer(
        [Question(wanted, asked, rows[:0]) for asked in (rows, rows[:0])]
    )
    assert torch.equal(answer > 0.5, (dataset.labels[rows] == 0) & (wanted == "red"))
    assert not len(none)


def test_a_reply_in_parts_is_its_text_without_its_reasoning(command, server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "blue?"}]}
    parts = [thought, {"type": "text", "text": "red "}, {"type": "text", "text": "paint"}]
    server.script = lambda _: completion(parts)
    assert command().ask([question()], "") == ["red paint"]
