"""New processes that do not pay for importing torch, which takes about 5 seconds in a fresh interpreter.

They are forked from multiprocessing's fork server, which has imported torch and tokenfeed and has done
nothing else. So, like spawned processes, they inherit nothing from the test. Use the fixture `forkserver`.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile


def start_forkserver():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "tokenfeed.stream"])
    multiprocessing.forkserver.ensure_running()
    return context


class Script:
    """Like `Popen` of `python -c CODE ARGUMENTS`, with text pipes for stdin and stdout."""

    def __init__(self, forkserver, code, *arguments, env):
        (child_in, parent_out), (parent_in, child_out) = forkserver.Pipe(False), forkserver.Pipe(False)
        self._process = forkserver.Process(target=_run, args=(code, arguments, env, child_in, child_out))
        self._process.start()
        self.stdin = os.fdopen(os.dup(parent_out.fileno()), "w")
        self.stdout = os.fdopen(os.dup(parent_in.fileno()))
        for end in (child_in, child_out, parent_in, parent_out):
            end.close()

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def _run(code, arguments, env, stdin, stdout):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    # The script's own workers start in the platform's usual way.
    multiprocessing.set_start_method(None, force=True)
    sys.argv = ["-c", *arguments]
    sys.stdin, sys.stdout = os.fdopen(os.dup(stdin.fileno())), os.fdopen(os.dup(stdout.fileno()), "w")
    exec(code, {"__name__": "__main__"})
