"""`show`: the terminal, the page, the trace, and plans that were edited."""

import io
import json
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import nets
import pytest
import torch
import transformers
from oracle import KIND, assert_same_step
from rich.console import Console
from toys import cluster, graph_of, layer, plan_of

import shardwright.torch as swt
from shardwright import InputError, Plan
from shardwright.core.timeline import length_s
from shardwright.pipeline.timeline import predicted_timeline
from shardwright.report.plan import render_details, render_plan
from shardwright.report.summary import limit


@pytest.fixture
def planned(cli, tmp_path):
    config = transformers.GPT2Config(vocab_size=67, n_embd=32, n_layer=4, n_head=4, architectures=["GPT2LMHeadModel"])
    config.to_json_file(tmp_path / "config.json")
    flags = "--devices", "2xcpu", "--microbatch", 2, "--split", "even", "--schedule", "zero-bubble"
    cli("plan", tmp_path / "config.json", *flags, "-o", tmp_path / "plan.json")
    (tmp_path / "config.json").unlink()
    return tmp_path / "plan.json"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = Counter(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1

    def handle_data(self, data):
        self.text += data


def test_show_needs_only_the_plan(cli, planned, tmp_path):
    code, out, _ = cli("show", planned, "--html", tmp_path / "page.html", "--trace", tmp_path / "trace.json")
    assert code == 0 and max(map(len, out.splitlines())) <= 80
    assert all(words in out for words in ("transformer.h.{0..1}", "optimizer", "capacity", "limited by", "parameters"))
    assert [set(line[7:]) >= set("FBW") for line in out.splitlines() if line.startswith(("     0 F", "     1 ."))] == [
        True
    ] * 2
    html = (tmp_path / "page.html").read_text()
    assert Page(html).tags["svg"] >= 5 and "http" not in html.replace("http-equiv", "")
    assert Plan.load(planned)._repr_html_() in html
    assert cli("show", planned, "--json")[1] == planned.read_text()

    slices = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    counts = {"forward": 16, "backward": 16, "weight": 16, "transfer": 16, "ties": 2, "update": 2}
    assert Counter(event["cat"] for event in slices) == counts
    assert max(e["ts"] + e["dur"] for e in slices) == pytest.approx(1e6 * Plan.load(planned).estimate.step_s)
    for one, other in pairwise(sorted(slices, key=lambda e: (e["pid"], e["tid"], e["ts"]))):
        assert (one["pid"], one["tid"]) != (other["pid"], other["tid"]) or one["ts"] + one["dur"] <= other["ts"]


def test_odd_names_stay_text(cli, tmp_path):
    cli("plan", f"{nets.__file__}:odd", "--devices", "4xcpu", "--pp", 4, "-o", tmp_path / "plan.json")
    out = cli("show", tmp_path / "plan.json", "--html", tmp_path / "page.html")[1]
    page = Page((tmp_path / "page.html").read_text())
    assert not page.tags["script"] and page.tags["b"] == 5  # the headline figures
    for text in out, page.text:
        assert all(name in text for name in ("</script><b>", "[red]", r"'b'\n", r"\x1b[2J")) and "\x1b" not in text


@pytest.mark.parametrize(
    ("schedule", "per_device"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("zero-bubble", 2)]
)
def test_a_long_step_is_extrapolated_closely(schedule, per_device):
    graph = graph_of([layer(at, 3 + at % 5) for at in range(16)])
    plan = plan_of(graph, cluster(4), 1001, schedule=schedule, split="even", stages_per_device=per_device)
    assert length_s(predicted_timeline(plan)) == pytest.approx(plan.estimate.step_s, rel=0.01)
    assert schedule != "gpipe" or plan.estimate.devices[0].activation_bytes >= 1001 * 4000


@pytest.mark.parametrize(
    ("flops", "link", "batch", "cause"),
    [(1, 1e9, 99, "the work itself"), (9, 1e9, 99, "device 0"), (1, 1e9, 1, "filling"), (1, 0.1, 99, "the link")],
)
def test_what_limits_the_step(flops, link, batch, cause):
    plan = plan_of(graph_of([layer(0, flops), layer(1)]), cluster(2, link_bytes_per_s=link), batch)
    assert f"limited by {cause}" in limit(plan)[0]


def printed(renderable):
    console = Console(width=200, file=io.StringIO())
    console.print(renderable)
    return console.file.getvalue().splitlines()


def test_the_verdict_comes_before_the_tables():
    graph = graph_of([layer(at, size_bytes=2**20) for at in range(4)])
    roomy, short = (plan_of(graph, cluster(4, memory_mib * 2**20), 4, dp=2) for memory_mib in (64, 1))
    for render in render_plan, lambda plan: render_details(plan, predicted_timeline(plan)):
        assert printed(render(roomy))[1].startswith("Fits: ")
        verdict, cause, remedy, *rest = printed(render(short))[1:]
        assert verdict.startswith("Does not fit: ") and verdict.endswith("of its 1 MiB.") and remedy == short.remedy
        assert "of the optimizer's temporaries" in cause and "activations" not in cause
        assert any("stands for 2 devices" in line for line in rest)
    busy = plan_of(graph_of([layer(at, size_bytes=1) for at in range(4)]), cluster(2, 100), 4)
    assert "of activations" in printed(render_plan(busy))[2]


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document, sort_keys=True))


def move_a_block(document):
    document["stages"][1]["modules"].insert(0, document["stages"][0]["modules"].pop())


def test_an_edited_plan_is_estimated_again(cli, planned):
    before = Plan.load(planned)
    edit(planned, lambda document: None)
    assert Plan.load(planned) == before
    edit(planned, lambda document: document["estimate"].update(step_s=1e-9))
    _, out, err = cli("show", planned, "--json")
    assert "estimated again" in err and json.loads(out)["estimate"]["step_s"] == before.estimate.step_s
    edit(planned, move_a_block)
    edit(planned, lambda document: document["stages"][0].update(recompute=[1, 1]))
    Plan.load(planned).save(planned)  # which must not pass the stale figures off as fresh
    assert cli("show", planned, "-o", planned)[0] == 0
    after = Plan.load(planned)
    assert not after.edits and after.estimate.step_s > before.estimate.step_s and after.stages[0].recompute == (1, 1)
    assert "transformer.h.1.ln_1.weight" in after.stages[1].parameters


@pytest.mark.wide
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document["stages"][0]["modules"].append("transformer.hh"), "no such module"),
        (lambda document: document["stages"][0]["parameters"].pop(), "follow from its modules"),
        (lambda document: document["stages"][0].update(device=1), "each of the devices"),
        (lambda document: document["stages"][0].update(modules=[]), "lists no module"),
        (lambda document: document["stages"].reverse(), "dependency order"),
        (lambda document: document.update(microbach=4), "microbach"),
        (lambda document: document.update(microbatch=99), "larger than"),
        (lambda document: document["stages"][0].update(recompute=[99]), "recompute 99 blocks"),
        (lambda document: document.update(format=2), "Upgrade"),
        (
            lambda document: (
                document["model"].update(config=None, name="evil.py:run") or document["workload"].update(seq=None)
            ),
            "--model",
        ),
    ],
)
def test_a_bad_edit_gets_one_message(cli, planned, change, message):
    edit(planned, change)
    code, out, err = cli("show", planned)
    assert (code, out) == (2, "") and message in err.splitlines()[-1]


def test_the_runtime_takes_an_edited_schedule_but_not_stale_parameters(tmp_path):
    (model, batch), path = nets.odd(), tmp_path / "plan.json"
    swt.plan(model, batch, devices=f"1x{KIND}", stages_per_device=2).save(path)
    edit(path, lambda document: document.update(schedule="gpipe", microbatch=3))
    twin = nets.Odd()
    twin.load_state_dict(model.state_dict())
    assert_same_step(swt.parallelize(model, Plan.load(path)), twin, batch)
    edit(path, move_a_block)
    with pytest.raises(InputError, match="shardwright show"):
        swt.parallelize(model, Plan.load(path))


def record_two_steps(path):
    torch.manual_seed(0)
    model, batch = nets.odd()
    split = swt.parallelize(
        model, swt.plan(model, batch, devices=f"2x{KIND}", microbatch=1, schedule="1f1b", split="even")
    )
    with split.record(path) as spans:
        split.forward_backward(**batch)
        split.evaluate(**batch)
    return spans


def test_the_runtime_records_a_trace(workers, tmp_path):
    spans, others = workers.run(2, record_two_steps, tmp_path / "trace.json")
    assert spans == others and all(0 <= span.start_s < span.end_s for span in spans)
    assert Counter(span[:2] for span in spans) == {
        (d, k): n for d in (0, 1) for k, n in (("forward", 8), ("backward", 4))
    }
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert trace["otherData"] == {"origin": "measured"} and sum(e["ph"] == "X" for e in trace["traceEvents"]) == 24


def test_the_published_schemas_are_current_and_accept_our_files(planned):
    import jsonschema
    import schemas

    from shardwright import Rules

    folder = Path(schemas.__file__).parents[1] / "docs" / "schemas"
    plan = json.loads(planned.read_text())
    rules = [
        Rules.from_windows([(("a", "b"), (None, ("x", "y")))]),
        Rules.from_fullmatch([(".*", None)]),
        Rules.from_logical([("embed", "fsdp")]),
        Rules.from_tp_plan({"up": "colwise"}, "model"),
    ]
    files = {"plan": [plan], "cluster": [plan["cluster"]], "rules": [json.loads(each.to_json()) for each in rules]}
    for name, schema in schemas.current().items():
        assert json.loads((folder / f"{name}.json").read_text()) == schema, "run: python tests/schemas.py"
        for document in files[name]:
            jsonschema.validate(document, schema)
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(document | {next(iter(document)): 7}, schema)
