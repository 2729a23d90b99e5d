"""A forked child runs this file first, to do what `python ARGUMENTS...` would. forks.py sets REQUEST."""

import os
import runpy
import sys
import tempfile


def set_path(first):
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, first)


def main(arguments, env, cwd):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            set_path(os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            set_path("")
            exec(code, {"__name__": "__main__"})
        case [script, *rest]:
            sys.argv = [script, *rest]
            set_path(os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")


if __name__ == "as_python":
    main(*globals()["REQUEST"])
