"""Starting ranks as forks of a process that has done the slow imports."""
