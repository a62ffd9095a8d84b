from rayquota.cli import main

main()
