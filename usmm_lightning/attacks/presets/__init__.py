"""Published methods and StrongTransfer. A preset lists parts and has no loop."""
