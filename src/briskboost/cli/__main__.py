from briskboost.cli.main import run

run()
