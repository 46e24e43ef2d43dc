from truetally.cli.main import run

run()
