from nearfirst.cli import main

main()
