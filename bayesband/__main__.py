from bayesband.cli.main import main

main()
