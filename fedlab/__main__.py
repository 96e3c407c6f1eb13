from fedlab.cli import main

main()
