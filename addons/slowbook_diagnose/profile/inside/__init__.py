"""Code that runs in the measured process. It observes and changes the job, and judges nothing."""
