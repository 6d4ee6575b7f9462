"""`python -m abreast`, which is the `abreast` command."""

from abreast.cli import main

if __name__ == "__main__":
    main()
