from worldreel.cli import main

main()
