"""One comparison, from its files to its verdict and times."""

import random
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from foldnorm import _binding
from foldnorm._fusing import explain, fuse
from foldnorm.cli import timing
from foldnorm.cli.compare import draws, files, models, pairing, speed
from foldnorm.cli.compare.calls import Caller, NoBackwardError
from foldnorm.cli.compare.closeness import describe_errors
from foldnorm.cli.compare.isolation import Say
from foldnorm.cli.compare.judge import Judge, MismatchError
from foldnorm.cli.compare.settings import Settings, checked_tolerance
from foldnorm.cli.compare.trees import copied
from foldnorm.cli.compare.trials import Trials, next_seed
from foldnorm.cli.errors import UsageError


def compare(job: files.Job, settings: Settings, say: Say) -> bool:
    """Whether the solution matches. It runs the files' code in this process."""
    device = timing.choose_device(settings.device)
    _binding.load()
    seeds = random.Random(settings.seed)
    draws.seed_everything(next_seed(seeds))
    module, make_solution = files.load(job)
    settings = _with_stated_tolerances(settings, module)
    inputs = _arguments(module, "get_inputs", next_seed(seeds))
    repeats = draws.are_same_inputs(inputs, _arguments(module, "get_inputs", next_seed(seeds)))
    seed = next_seed(seeds)
    reference, solution = (
        models.build(
            name, make, _arguments(module, "get_init_inputs", seed), inputs, device, settings.eval
        )
        for name, make in (("Model", module.Model), ("ModelNew", make_solution or module.Model))
    )
    pairs = pairing.pair(reference, solution, settings.pair_in_order)
    if make_solution is None:
        say(f"{job}: {_fuse(solution.model, copied(inputs, device))}")
    callers = (
        Caller(reference.model, {name: name for name in reference.initial}, device),
        Caller(solution.model, pairs, device),
    )
    trials = Trials(module.get_inputs, reference, pairs, seeds, repeats)
    if not _judge(job, callers, trials, settings, say):
        return False
    del callers  # with the tensors that they hold
    speed.report([reference.model, solution.model], inputs, device, say)
    return True


def _with_stated_tolerances(settings: Settings, reference: ModuleType) -> Settings:
    rtol, atol = (
        checked_tolerance(name, getattr(reference, name, None)) if given is None else given
        for name, given in (("RTOL", settings.rtol), ("ATOL", settings.atol))
    )
    return replace(settings, rtol=rtol, atol=atol)


def _arguments(module: ModuleType, function: str, seed: int) -> Any:
    draws.seed_everything(seed)
    arguments = getattr(module, function)()
    if not isinstance(arguments, (list, tuple)):
        raise UsageError(f"{function}() returns a {type(arguments).__name__}, not a list")
    return arguments


def _fuse(model: torch.nn.Module, inputs: Any) -> str:
    with torch.no_grad():
        report = explain(fuse(model), *inputs)
    if not report.fused:
        raise UsageError(f"it does not define ModelNew, and Model has nothing to fuse\n{report}")
    return str(report)


def _judge(
    job: files.Job, callers: tuple[Caller, Caller], trials: Trials, settings: Settings, say: Say
) -> bool:
    judge = Judge(*callers, settings)
    stated = {"rtol": settings.rtol, "atol": settings.atol}
    tolerances = "".join(f"; {name} {each:g}" for name, each in stated.items() if each is not None)
    gradients = None
    is_forward_right = False
    try:
        for trial in trials.forward(settings.keep_parameters):
            judge.hold(trial)
        is_forward_right = True
        gradients = _judge_gradients(judge, trials, settings)
    except MismatchError as mismatch:
        say(f"{job}: MISMATCH ({mismatch}{tolerances})")
    if gradients is None:
        if is_forward_right:
            say("  without gradients it matches: --forward-only")
        elif hint := _way_to_match(callers, trials, settings):
            say(f"  {hint}")
        return False
    say(f"{job}: match ({describe_errors(judge.findings.outputs)}{tolerances})")
    say(f"  {'gradients':<12} {gradients}")
    if noisy := ", ".join(sorted(judge.findings.within_noise)):
        say(f"  {'noise':<12} beyond the tolerance by Model's own rounding: {noisy}")
    return True


def _judge_gradients(judge: Judge, trials: Trials, settings: Settings) -> str:
    if settings.forward_only:
        return "not judged: --forward-only"
    try:
        for trial in trials.backward(settings.keep_parameters):
            judge.hold(trial)
    except NoBackwardError as reason:
        return f"not judged, only the forward pass: {reason}"
    except torch.OutOfMemoryError as error:
        raise UsageError("the gradients do not fit in memory; try --forward-only") from error
    within_tolerance = judge.findings.gradients
    return f"agree ({describe_errors(within_tolerance)})" if within_tolerance else "agree"


def _way_to_match(callers: tuple[Caller, Caller], trials: Trials, settings: Settings) -> str | None:
    """Names an option only after the forward pass has matched under it."""

    def matches(keep_parameters: bool) -> bool:
        judge = Judge(*callers, settings)
        with suppress(Exception):  # a mismatch, or any failure in a mode that nobody asked for
            for trial in trials.forward(keep_parameters):
                judge.hold(trial)
            return True
        return False

    if not settings.keep_parameters and trials.draws_state and matches(keep_parameters=True):
        return (
            "it matches with the initial parameters (--keep-parameters), "
            "so ModelNew ignores one or keeps an old copy"
        )
    if not settings.eval:
        for caller in callers:
            caller.model.eval()
        if matches(settings.keep_parameters):
            return "in evaluation mode it matches: --eval"
    return None
