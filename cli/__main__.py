from truetally.cli.main import main

main()
