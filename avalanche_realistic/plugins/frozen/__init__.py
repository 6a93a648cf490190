"""Methods that gather statistics of a frozen backbone's features."""
