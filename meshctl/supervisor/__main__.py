from meshctl.supervisor.main import main

main()
