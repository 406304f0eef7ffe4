from gputally.cli import main

main(prog_name="gputally")
