"""Run the checks on every architecture that can be built, or on those that are named.

python -m tests.architectures [--checks anatomy,attention] [llama timm/vit diffusers ...]

A library's name stands for all its models: transformers, timm or diffusers.
Each model gets a process of its own, with limits on its memory and time. It needs `fork`.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter, defaultdict

os.environ["HF_HUB_OFFLINE"] = "1"  # a few configurations would fetch another's

import torch
import transformers
from tqdm import tqdm

import hookkit as hk
from tests.architectures import checks, tiny, vision

EXTRA_BYTES, CPU_SECONDS = 2 << 30, 120
FAILURES = "WRONG", "CRASH", "HookError", "HookWarning", "killed"
USUAL = "right", "built", "all found", "all recognised", "has none", "declares no blocks", "in part"


def examine(kind, chosen, report):
    """In the child. It sends a dict of verdicts for each step."""
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * resource.getpagesize() + EXTRA_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        model = (vision if kind in vision.KINDS else tiny).build(kind)
        checks.step(model)
    except Exception as error:  # with no hookkit involved
        report.send({"model": f"not built: {type(error).__name__}"})
        return
    report.send({"model": "built"})
    for check in chosen:
        try:
            report.send(check(model))
        except Exception as error:
            report.send({check.__name__.replace("_", " "): verdict_on(error)})


def verdict_on(error):
    text = " ".join(str(error).split())[:300]
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return "over the memory limit"
    names = {AssertionError: "WRONG", hk.HookError: "HookError", hk.HookWarning: "HookWarning"}
    kind = next((name for cls, name in names.items() if isinstance(error, cls)), "CRASH")
    return f"{kind}: {type(error).__name__ * (kind == 'CRASH')} {text}"


def verdicts_of(kind, chosen):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=examine, args=(kind, chosen, sender))
    child.start()
    sender.close()
    found = {}
    try:
        while True:
            found |= receiver.recv()
    except EOFError:
        child.join()
    if child.exitcode:
        found |= {"process": "killed"} if found else {"model": "not built: killed"}
    return found


def main():
    by_name = {check.__name__: check for check in checks.CHECKS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help="libraries, or models such as llama and timm/vit")
    parser.add_argument("--checks", default=",".join(by_name), help="default: %(default)s")
    options = parser.parse_args()
    # transformers goes first, because it builds some models in another way once timm is imported.
    libraries = dict.fromkeys(sorted(tiny.model_classes()), "transformers")
    libraries |= {kind: kind.partition("/")[0] for kind in vision.KINDS}
    known = {*libraries, *libraries.values()}
    wanted = {*options.kinds} or known
    if unknown := wanted - known | {*options.checks.split(",")} - {*by_name}:
        parser.error(f"there is no library, model or check called {', '.join(sorted(unknown))}")
    chosen = [by_name[name] for name in options.checks.split(",")]

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", hk.HookWarning)
    checks.anatomy(tiny.build("llama"))  # so that no child has to import all this again

    groups = defaultdict(lambda: defaultdict(Counter))
    kinds = [kind for kind, library in libraries.items() if {kind, library} & wanted]
    for kind in tqdm(kinds, unit="model", disable=None):
        counts = groups["timm and diffusers" if kind in vision.KINDS else "transformers"]
        if kind in vision.KINDS:
            vision.library(libraries[kind])  # once, for all the children
        for subject, verdict in verdicts_of(kind, chosen).items():
            counts[subject][verdict.partition(":")[0]] += 1
            if verdict not in USUAL and (subject, verdict[:8]) != ("mlps", "left out"):
                tqdm.write(f"{kind}: {subject}: {verdict}")
    for group, counts in groups.items():
        print(f"\n{group}")
        for subject, verdicts in counts.items():
            print(f"{subject:12}", ", ".join(f"{v} {n}" for v, n in sorted(verdicts.items())))
    return any(
        v in FAILURES for counts in groups.values() for each in counts.values() for v in each
    )


if __name__ == "__main__":
    sys.exit(main())
