"""A patched process, from which patched ranks are forked.

`patch_all()` looks through every module. In a new fork that copies most of the heap, which takes longer than most
scenarios do, so the launcher pays for it once on behalf of all ranks.
"""

import contextlib
import multiprocessing
import os
import pickle

import safe_modules


class Launcher:
    """A fork of the test process."""

    current = None
    """The one that `patched` uses. Without one, ranks are forked from the test process."""

    start_method = "fork"

    def __init__(self):
        self._pipe, far_end = multiprocessing.Pipe()
        self._process = None
        process = multiprocessing.get_context(self.start_method).Process(target=self._serve, args=(far_end,))
        process.start()
        self._process = process
        far_end.close()

    def close(self):
        self._process.kill()  # Its ranks end with it.
        self._process.join()

    def call(self, function, *args):
        try:
            request = pickle.dumps((function, args, dict(os.environ), os.getcwd()))
        except (AttributeError, TypeError, pickle.PicklingError):  # Such as a lambda, which only a fork can pass on.
            return function(*args)
        return self._ask(request)

    def _ask(self, request):
        self._pipe.send_bytes(request)
        result, error = pickle.loads(self._pipe.recv_bytes())
        if error is not None:
            raise error
        return result

    def _serve(self, pipe):
        self._pipe.close()
        with contextlib.suppress(EOFError):
            while request := pipe.recv_bytes():
                try:
                    function, args, environment, folder = pickle.loads(request)
                    os.environ.clear()
                    os.environ.update(environment)
                    os.chdir(folder)
                    safe_modules.patch_all()
                    reply = function(*args), None
                except Exception as error:
                    reply = None, error
                pipe.send_bytes(pickle.dumps(reply))
