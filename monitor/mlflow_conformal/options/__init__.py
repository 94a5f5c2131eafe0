"""Every option, declared once. Python keywords, flags and YAML keys are all made from these groups.

A group holds checked and parsed values, so make one from a user's input with ``validation.parse_options``.
The command line reads these modules to print its help, so they import nothing that is slow to load.
"""
