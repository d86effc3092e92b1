from basinscope.cli import run_process

run_process()
