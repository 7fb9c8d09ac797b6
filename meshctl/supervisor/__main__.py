from meshctl import system

with system.lasting_imports():
    from meshctl.supervisor.main import main

main()
