"""The `kernym` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python would act on Ctrl-C only once the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["kernym", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
