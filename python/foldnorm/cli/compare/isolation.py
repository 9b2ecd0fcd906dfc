"""Runs one comparison in a process of its own, and believes only an answer that it sends."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from foldnorm.cli.errors import UsageError

Say = Callable[[str], None]
Work = Callable[[Say], bool]

# Imported once for all children: seconds each, and neither starts CUDA or threads, which a fork
# would not survive. Autograd imports the second on its first use.
_PRELOADED = ["torch", "torch.fx.experimental.symbolic_shapes"]
_SECONDS_TO_EXIT = 2  # ample, unless a thread of the file's keeps the process alive
_LONGEST_WAIT = 3600  # seconds; poll() takes no infinite or huge timeout


def run(work: Work, say: Say, seconds: float) -> bool:
    """`work(say)` in a child. Raises `UsageError` for every end other than a returned answer."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, sender))
    with receiver:
        with sender:
            child.start()
        try:
            return _listen(child, receiver, say, seconds)
        finally:
            if child.is_alive():
                child.kill()
            child.join()


def _listen(child: BaseProcess, receiver: Connection, say: Say, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        # The pipe alone is not enough: a grandchild can hold it open after the child has died.
        if not wait([receiver, child.sentinel], min(left, _LONGEST_WAIT)):
            continue
        message = None
        with suppress(EOFError, OSError):
            message = receiver.recv() if receiver.poll() else None
        if isinstance(message, str):
            say(message)
            continue
        child.join(_SECONDS_TO_EXIT)
        if isinstance(message, bool):
            return message
        raise message or UsageError(f"its process {_describe_end(child)} before it had finished")
    raise UsageError(f"it did not finish in {seconds:g} seconds; --timeout allows more")


def _describe_end(child: BaseProcess) -> str:
    if child.exitcode is None:
        return "hung up"
    if child.exitcode < 0:
        return f"was killed by signal {-child.exitcode} ({signal.strsignal(-child.exitcode)})"
    return f"exited with status {child.exitcode}"


def _serve(work: Work, sender: Connection) -> None:
    os.dup2(2, 1)  # what the file prints must not pass for a verdict
    sys.stdout = sys.stderr
    with suppress(KeyboardInterrupt, BrokenPipeError):  # the parent is leaving too
        sender.send(answer_of(work, sender.send))


def answer_of(work: Work, say: Say) -> bool | UsageError:
    try:
        return work(say)
    except UsageError as error:
        return error
    except SystemExit as error:
        return UsageError(f"it called sys.exit({error.code!r})")
    except Exception:  # the file's own code, whose author needs the traceback
        return UsageError(f"it failed:\n{traceback.format_exc().rstrip()}")
