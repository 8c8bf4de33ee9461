from tunelathe.cli.main import main

main()
