from .cli.parsing import main

if __name__ == "__main__":
    main()
