from carlos.cli.main import main

main()
