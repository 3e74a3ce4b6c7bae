from cellflow.cli import main

main(prog_name="cellflow")
