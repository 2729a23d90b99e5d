"""`python -m postbus`."""

from postbus._cli import main

if __name__ == "__main__":
    main()
