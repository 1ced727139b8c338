"""Random runs at production sizes: chains of forks over views, lists and mixtures, with skips and resumes.

A run is described by plain JSON, which is stored beside its states and the hashes of its batches. So the
pins do not depend on the random choices below, which only `python -m support.chains FOLDER COUNT` makes.
"""

import itertools
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import tokenfeed.stream
from support.production import checksum, write_corpora
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Mix, TokenStream
from tokenfeed.stream.planning.plan import PLAN_VERSION

#: The batches that are hashed after each state.
WINDOW = 4


def make_view(folder, name, *steps):
    corpus = Corpus(folder / name)
    for step, share, seed in steps:
        if step == "sample":
            corpus = corpus.select(fraction=share, seed=seed)
        elif step == "repeat":
            corpus = corpus.repeat(share, seed=seed)
        elif step == "exclude":
            corpus = corpus.select(exclude=range(seed, 2000, share))
        else:
            corpus = corpus.split(share, seed=seed)[step == "held"]
    return corpus


def make_source(folder, source):
    if "views" in source:
        return [make_view(folder, *view) for view in source["views"]]
    stages = []
    for weights, tokens, *ramp in source["stages"]:
        views = {make_view(folder, *view): weight for view, weight in weights}
        stages.append(Mix(views, to=dict(zip(views, ramp, strict=False)) or None, tokens=tokens))
    return stages


def make_setting(call):
    if call is None:
        return None
    name, arguments, keywords = call
    return getattr(tokenfeed.stream, name)(*arguments, **keywords)


def make_arguments(folder, settings):
    makers = {"source": lambda source: make_source(folder, source)}
    makers |= {"layout": make_setting, "objective": make_setting}
    return {name: makers[name](value) if name in makers else value for name, value in settings.items()}


def make_run(folder, run, **more):
    """The stream that a run's description stands for."""
    stream = TokenStream(**make_arguments(folder, run["start"]) | more)
    for fork in run["forks"]:
        stream = stream.fork(**make_arguments(folder, fork))
    return stream


def describe_rest(stream, state):
    """The steps left after a state, and the hash of the first few."""
    loader = stream.loader()
    loader.load_state_dict(state)
    return [loader.remaining, *checksum(itertools.islice(loader, WINDOW))]


def describe_end(stream, epoch):
    """An epoch's steps, and the hash of its last ones, in which ranks split batches."""
    loader = stream.loader()
    loader.set_epoch(epoch)
    steps = len(loader)
    loader.seek(max(stream.summary().batches - 7, 0))
    return [steps, *checksum(loader)]


def _random_view(rng, names):
    steps = [
        ["sample", rng.choice([0.1, 0.4, 0.8]), rng.randrange(2)],
        ["repeat", rng.choice([0.5, 1.5, "document % 3 + 0.2"]), rng.randrange(2)],
        ["exclude", rng.choice([3, 50]), rng.randrange(9)],
        [rng.choice(["rest", "held"]), 0.3, rng.randrange(2)],
    ]
    return [rng.choice(names), *rng.sample(steps, rng.choice([0, 0, 1, 1, 2]))]


def _random_source(rng, names):
    def views():
        return [_random_view(rng, names) for _ in range(rng.choice([1, 1, 2, 3]))]

    if rng.random() < 0.5:
        return {"views": views()}
    budgets = [rng.randrange(1, 12) * 1_000_003 for _ in range(rng.choice([1, 1, 2, 3]))]
    budgets[0] = rng.choice([None, *[budgets[0]] * 4])
    ramp = rng.choice([[], [], [1, 5, 2]])
    return {
        "stages": [[[[view, rng.randrange(1, 9)] for view in views()], tokens, *ramp] for tokens in budgets]
    }


def _random_form(rng, qa):
    """A layout and an objective that go together."""
    overflow = rng.choice(["split", "split", "split", "truncate", "drop"])
    rows, width = rng.choice([3, 8, 16]), rng.choice([500, 1024, 2048])
    padded = {"overflow": overflow, "overlap": rng.choice([0, 32]) * (overflow == "split")}
    padded_layouts = [
        ["Pad", [width], {"batch_size": rows * 2, **padded}],
        ["Bucket", [width], {"batch_size": rows * 2, **padded}],
        ["Bucket", [width], {"max_tokens": 16_384, **padded}],
    ]
    if qa:
        return {"layout": rng.choice(padded_layouts), "objective": ["ExtractiveQA", [], {}]}
    packed = {"batch_size": rows} | rng.choice([{}, {}, {}, {"balance": 4}])
    aligned = rng.choice([{}, {}, {"align": 4}, {"max_pieces": 9}])
    pack = ["Pack", [width * 2], {"overflow": overflow, **packed, **aligned}]
    concat = ["Concat", [width * 2], {"overflow": "split", **packed}]
    layout = rng.choice([pack, pack, pack, concat, concat, *padded_layouts])
    causal = ["CausalLM", [], rng.choice([{}, {}, {"shift": True}, {"flash_keys": layout in (pack, concat)}])]
    objective = rng.choice([causal] * 4 + [None, causal if layout is concat else ["MaskedLM", [], {}]])
    return {"layout": layout, "objective": objective}


def _random_run(rng, folder):
    qa = rng.random() < 0.08
    names = ["qa"] if qa else rng.choice([["long", "short", "chat"], ["long", "short"], ["short"], ["chat"]])
    start = {"source": _random_source(rng, names), **_random_form(rng, qa), "seed": rng.randrange(99)}
    start |= {"drop_last": rng.random() < 0.15, "plan_version": PLAN_VERSION}
    start |= rng.choice([{"shuffle": False}, *[{}] * 4, *({"lanes": lanes} for lanes in (2, 3, 5, 8))])
    run, points = {"start": start, "forks": []}, [(0, 0)]
    stream, mixed = make_run(folder, run), "stages" in start["source"]
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3, 4])):
        epoch = points[-1][0] + (not mixed and rng.choice([0, 0, 0, 1, 2]))
        stream.set_epoch(epoch)
        at = rng.randrange(points[-1][1] * (epoch == points[-1][0]), len(stream))
        form = _random_form(rng, qa)
        changes = [form, form, {"source": _random_source(rng, names)}, {"objective": form["objective"]}]
        changes += [changes[2], {"seed": rng.randrange(99)}, {"lanes": rng.randrange(1, 9)}]
        fork = {"at": at, "epoch": epoch} | rng.choice(changes) | rng.choice([{}, *changes])
        stream = stream.fork(**make_arguments(folder, fork))
        mixed = "stages" in fork["source"] if "source" in fork else mixed
        run["forks"].append(fork)
        points.append((epoch, at))
    return run, stream, points


def _pin(rng, folder):
    run, stream, points = _random_run(rng, folder)
    world = rng.choice([1, 2, 3, 7])
    run["rank"] = {"dp_rank": rng.randrange(world), "dp_world_size": world}
    resumed, loader, run["states"] = make_run(folder, run, **run["rank"]), stream.loader(), []
    # A state just before each fork, so that its batches cross the fork, and one anywhere after the last.
    for epoch, at in [*points[1:], (points[-1][0], None)]:
        loader.set_epoch(epoch)
        loader.seek(rng.randrange(points[-1][1] + 1, len(loader)) if at is None else max(at - 2, 0))
        if at is None and rng.random() < 0.4:
            loader.skip(rng.randrange(1, 30))
        state = loader.state_dict()
        run["states"].append([state, describe_rest(resumed, state)])
    run["end"] = [points[-1][0], describe_end(make_run(folder, run, **run["rank"]), points[-1][0])]
    return run


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        corpora, lines = write_corpora(Path(scratch)), []
        for number in itertools.count():
            # Many random settings do not go together, and some forks leave no position to pick.
            try:
                lines.append(json.dumps(_pin(random.Random(number), corpora)) + "\n")
            except (UsageError, ValueError) as error:
                print(number, error)
            if len(lines) == int(sys.argv[2]):
                break
    Path(sys.argv[1], "chains.jsonl").write_text("".join(lines))
