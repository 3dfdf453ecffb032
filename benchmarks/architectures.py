"""Verifies transformers' model types, built small, on two ranks against one process.

python benchmarks/architectures.py [MODEL_TYPE ...] [--layouts dp pp tp] [--results FILE] [--redo OUTCOME ...]

A type is verified, WRONG (it trains, to other gradients), refused (with one of our errors), failed (any other error, a
crash or a hang), or unbuilt (it does not build or train in one process). The exit status is 1 if any is WRONG.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone or a kernel to download
os.environ["TORCH_FAKE_TENSOR_DISPATCH_CACHE"] = "0"  # it pays only for more layers than these models have

import torch
import torch.distributed as dist
import transformers
from small_models import ROWS, loss_for, model_classes, plain_step, seed, small_model

import shardwright.torch as swt
from shardwright.core.errors import InputError, summary
from shardwright.core.verification import TOLERANCE, RankResult, Verification
from shardwright.torch.batch import Batch
from shardwright.torch.models.example_batches import IGNORED
from shardwright.torch.verify.compare import gradient_digests, gradient_errors
from shardwright.torch.verify.rounding_error import own_roundings

RANKS, LAYOUTS = 2, ("dp", "pp", "tp", "cp")
MICROBATCH = 2  # pinned for all, so that a model that mixes examples is planned once, and a pipeline has two
TYPES_BEFORE_RESTART = 40  # torch's caches only grow
OUTCOMES = VERIFIED, WRONG, REFUSED, FAILED, UNBUILT = "verified", "WRONG", "refused", "failed", "unbuilt"
LIBRARIES = r"\S*/site-packages/"
IN_FLOAT64 = " in float64"  # after a type's name
CPU = torch.device("cpu")


def cut(batch, count):
    """Equal parts of a batch. Each row has as many patches as any other, so flat ones are cut in the same way."""
    return [{name: tensor.chunk(count)[at].clone() for name, tensor in batch.items()} for at in range(count)]


def in_float64(batch):
    return {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in batch.items()}


def weightings(parts):
    """The weights that accumulation may give the parts' losses: shares of the labels or of the examples, or 1."""
    labels = [part["labels"] != IGNORED for part in parts if "labels" in part]
    counts = [[1] * len(parts), [int(each.sum()) for each in labels], [int(each[..., 1:].sum()) for each in labels]]
    return [[each / sum(row) for each in row] for row in counts if sum(row)] + [[1.0] * len(parts)]


class Case:
    """One model type in one rank. Its public methods are what the survey asks of a rank."""

    def __init__(self, model_type):
        self.model, self.batch = small_model(model_type.removesuffix(IN_FLOAT64))
        if model_type.endswith(IN_FLOAT64):
            self.model, self.batch = self.model.double(), in_float64(self.batch)
        self.loss = loss_for(self.batch)
        self.whole = plain_step(self.model, [(self.batch, 1.0)])
        self.parts, self.reference = [(self.batch, 1.0)], self.whole

    def inputs(self):
        return list(self.batch)

    def plan(self, layout):
        model = copy.deepcopy(self.model)
        return swt.plan(
            model, self.batch, devices=f"{RANKS}xcpu", loss=self.loss, microbatch=MICROBATCH, **{layout: RANKS}
        )

    def step(self, plan):
        """This rank's errors, the unsplit loss, and the parameters that have a gradient there."""
        split = swt.parallelize(copy.deepcopy(self.model), plan, loss=self.loss)
        seed()
        loss = split.forward_backward(**cut(self.batch, plan.dp)[split.dp_rank]).item()
        self._choose_reference(plan)
        errors = gradient_errors(split.named_parameters(), self.reference[1])
        result = RankResult(loss, errors, gradient_digests(split.named_parameters()), 0.0, 0, "cpu", "gloo", [])
        return result, self.reference[0], set(self.reference[1])

    def rounding(self):
        """The errors of the last step's reference, against float64."""
        seed()
        parts = [(Batch.of(part), weight) for part, weight in self.parts]
        return next(own_roundings(copy.deepcopy(self.model), self.loss, parts, CPU, "fp32", self.reference), None)

    def own_error(self):
        """The worst of the last step's reference, against float64."""
        exact = copy.deepcopy(self.model).double()
        gradients = plain_step(exact, [(in_float64(part), weight) for part, weight in self.parts])[1]
        for name, parameter in exact.named_parameters():
            parameter.grad = gradients.get(name)
        return max(gradient_errors(exact.named_parameters(), self.reference[1]).values())

    def _choose_reference(self, plan):
        """A model that mixes examples is compared with accumulation, weighted to be nearest to the whole batch."""
        self.parts, self.reference = [(self.batch, 1.0)], self.whole
        if plan.model.mixing and plan.microbatch < ROWS:
            parts = cut(self.batch, ROWS // plan.microbatch)
            alone = [plain_step(self.model, [(part, 1.0)])[1] for part in parts]

            def distance(weights):
                terms = list(zip(alone, weights, strict=True))
                return sum(
                    (sum(own.get(name, 0) * weight for own, weight in terms) - whole).square().sum()
                    for name, whole in self.whole[1].items()
                )

            self.parts = list(zip(parts, min(weightings(parts), key=distance), strict=True))
            self.reference = plain_step(self.model, self.parts)


def serve(rank, store, connection):
    """A rank: answers each request with a result, or with an outcome and its cause."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    case, survey_ended = None, multiprocessing.parent_process().sentinel
    while survey_ended not in multiprocessing.connection.wait([connection, survey_ended]):
        model_type, method, *arguments = connection.recv()
        try:
            if case is None or case[0] != model_type:
                case = model_type, Case(model_type)
            connection.send(getattr(case[1], method)(*arguments))
        except Exception as error:
            cause = re.sub(LIBRARIES, "", summary(error))
            connection.send(Stopped(REFUSED if isinstance(error, InputError) else FAILED, cause))


class Stopped(Exception):
    """An outcome and its cause, in place of a result."""


def has_failed(answer):
    return isinstance(answer, Stopped) and answer.args[0] == FAILED


class Ranks:
    """Rank processes that stay alive. They are forked from this one, so starting them again costs no imports."""

    def __init__(self, folder, limit_s):
        self.folder, self.limit_s = folder, limit_s
        self.processes, self.connections = [], []

    def ask(self, requests, together=False):
        """Sends the first ranks a request each, and returns their answers by rank, in the order that they came.

        A failure ends the ranks. If they work `together`, the others are not waited for.
        """
        if not self.processes:
            self._start()
        deadline_s, waiting, answers = time.monotonic() + self.limit_s, {}, {}
        for rank, request in enumerate(requests):
            waiting[self.connections[rank]] = rank
            with suppress(OSError):  # the rank has died, which its answer will say
                self.connections[rank].send(request)
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline_s - time.monotonic())):
            answers |= {rank: self._answer(rank) for rank in map(waiting.pop, ready)}
            if together and any(map(has_failed, answers.values())):
                break
        answers |= dict.fromkeys(waiting.values(), Stopped(FAILED, f"No answer within {self.limit_s:g} s."))
        if any(map(has_failed, answers.values())):
            self.stop()
        return answers

    def all(self, *request):
        answers = self.ask([request] * RANKS, together=True)
        if stopped := [answer for answer in answers.values() if isinstance(answer, Stopped)]:
            if len(stopped) < RANKS:  # unless all have refused, they may be out of step
                self.stop()
            raise stopped[0]
        return [answers[rank] for rank in range(RANKS)]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def _start(self):
        context, store = multiprocessing.get_context("fork"), Path(tempfile.mkdtemp(dir=self.folder)) / "store"
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=serve, args=(rank, store, theirs), daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def _answer(self, rank):
        try:
            return self.connections[rank].recv()
        except (EOFError, OSError):
            self.processes[rank].join()
            return Stopped(FAILED, f"A rank died, with exit code {self.processes[rank].exitcode}.")


def verify(ranks, model_type, plan):
    results, losses, trained = zip(*ranks.all(model_type, "step", plan), strict=True)
    if lost := trained[0].difference(*(result.errors for result in results)):
        return WRONG, f"No rank holds {min(lost)}."
    found = Verification(plan, "random", plan.model.mixing, losses[0], TOLERANCE, results)
    if found.may_be_rounding:
        found = replace(found, rounding=ranks.all(model_type, "rounding")[0])
    name, error = found.worst
    if not (found.passed or model_type.endswith(IN_FLOAT64)) and (own := ranks.all(model_type, "own_error")[0]) > 0.01:
        wider, layout = model_type + IN_FLOAT64, next(name for name in LAYOUTS if getattr(plan, name) > 1)
        outcome, cause = verify(ranks, wider, ranks.all(wider, "plan", layout)[0])
        return outcome, f"In float64, since the unsplit model is off by {own:.0e} in fp32. {cause}"
    notes = [f"Error {error:.0e} in {name}, {found.loss_error:.0e} in the loss"]
    notes += ["allowing for rounding"] if found.rounding else []
    notes += [f"in microbatches of {plan.microbatch} ({re.sub(LIBRARIES, '', found.mixing)})"] if found.mixing else []
    notes += [f"unequal copies of {copied}" for copied in found.unequal_copies[:1]]
    return VERIFIED if found.passed else WRONG, ", ".join(notes) + "."


def survey(ranks, model_type, layouts):
    """Yields a record for each layout. The ranks plan different layouts at the same time."""

    def record(layout, outcome, cause, inputs=()):
        return {"type": model_type, "layout": layout, "outcome": outcome, "cause": cause, "inputs": inputs}

    try:
        inputs = ranks.all(model_type, "inputs")[0]
    except Stopped as stopped:
        yield from (record(layout, UNBUILT, stopped.args[1]) for layout in layouts)
        return
    for start in range(0, len(layouts), RANKS):
        together = layouts[start : start + RANKS]
        plans = ranks.ask([(model_type, "plan", layout) for layout in together])
        for rank, layout in enumerate(together):
            plan = plans[rank]
            try:
                outcome = plan.args if isinstance(plan, Stopped) else verify(ranks, model_type, plan)
            except Stopped as stopped:
                outcome = stopped.args
            yield record(layout, *outcome, inputs)


def print_counts(records):
    """For each layout: the counts, and the types that did not verify, by cause."""
    for layout in dict.fromkeys(record["layout"] for record in records):
        own = [record for record in records if record["layout"] == layout]
        counts = {outcome: sum(record["outcome"] == outcome for record in own) for outcome in OUTCOMES}
        built = len(own) - counts[UNBUILT]
        print(f"\n{layout}={RANKS}: {built} of {len(own)} types build and train in one process. Of those:")
        print(*(f"{counts[each]} {each} ({counts[each] / max(built, 1):.1%})" for each in OUTCOMES[:-1]), sep=", ")
    causes = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record["outcome"] != VERIFIED:
            causes[record["outcome"], record["cause"]][record["type"]].append(record["layout"])
    for (outcome, cause), types in sorted(causes.items()):
        names = (name if outcome == UNBUILT else f"{name} ({', '.join(its)})" for name, its in types.items())
        print(f"\n{outcome}: {', '.join(names)}\n    {cause}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="all, if none is given")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["dp", "pp"])
    parser.add_argument("--results", type=Path, help="a file of JSON lines to append to; what it has is not run again")
    parser.add_argument("--redo", nargs="*", choices=OUTCOMES, help="outcomes to run again; alone, all but verified")
    parser.add_argument("--limit-s", type=float, default=180, help="for building, for planning, and for a step")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - model_classes().keys():
        parser.error(f"not in the surveyed mappings: {', '.join(sorted(unknown))}")
    arguments.types = arguments.types or list(model_classes())
    arguments.redo = OUTCOMES[1:] if arguments.redo == [] else arguments.redo or ()
    return arguments


def main():
    arguments = parse_arguments()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    lines = arguments.results.read_text().splitlines() if arguments.results and arguments.results.exists() else []
    records = {(record["type"], record["layout"]): record for record in map(json.loads, lines)}
    done = {key for key, record in records.items() if record["outcome"] not in arguments.redo}
    left = {name: [each for each in arguments.layouts if (name, each) not in done] for name in arguments.types}
    gc.freeze()  # the ranks' collections then skip all that was imported
    with tempfile.TemporaryDirectory() as folder, Path(arguments.results or os.devnull).open("a") as file:
        ranks = Ranks(folder, arguments.limit_s)
        try:
            for count, name in enumerate(filter(left.get, left), 1):
                for record in survey(ranks, name, left[name]):
                    records[name, record["layout"]] = record
                    print(json.dumps(record), file=file, flush=True)
                    print(f"{name:32}{record['layout']}  {record['outcome']:10}{record['cause']:.160}", flush=True)
                if count % TYPES_BEFORE_RESTART == 0:
                    ranks.stop()
        finally:
            ranks.stop()
    asked = [records[name, layout] for name in arguments.types for layout in arguments.layouts]
    print_counts(asked)
    return any(record["outcome"] == WRONG for record in asked)


if __name__ == "__main__":
    sys.exit(main())
