from guiderail.cli import app

app(prog_name="guiderail")
