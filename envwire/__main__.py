from envwire.cli import main

main()
