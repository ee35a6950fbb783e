"""Starting and stopping a server's parts."""
