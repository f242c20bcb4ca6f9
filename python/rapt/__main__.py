from rapt.cli import main

main()
