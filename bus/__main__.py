"""`python -m postbus`."""

from postbus._tools.cli import main

if __name__ == "__main__":
    main()
