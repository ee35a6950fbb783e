"""The `Server`, and putting one run of it together.

server, runnable            The public class: what is declared, and how to run it.
launch, assembly            One run: its supervisor and transports, and its engine.
extensions                  Which features that run gets.
mounting, running_mounts    `mount` and `unmount`, before a run and during one.
from_config, mounted_file   A config file as a server, and as mounts on one;
caller_texts, reloading     its `${caller:NAME}`, and applying it again.
advice, status, inspection  What the operator and the command line are told.
"""
