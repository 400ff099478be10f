from fpqcli.main import run

run()
