"""What every way in shares: resuming, saving, logging, signals and the watchdog."""
