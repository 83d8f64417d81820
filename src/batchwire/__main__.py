"""`python -m batchwire`."""

from batchwire.cli import run

if __name__ == "__main__":
    run()
