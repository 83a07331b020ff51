"""reproduce.sh's way in: `python -m studies MODULE COMMAND [flags]` runs that study's `main`."""

import importlib
import sys

import ocsvm_contrastive as oc

module, command, *argv = sys.argv[1:]
sys.argv[0] = f"reproduce.sh {command}"  # as --help shows it
with oc.plain_errors():
    importlib.import_module(f"studies.{module}").main(argv)
