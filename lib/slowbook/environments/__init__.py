"""Install other releases of torch: choose a build for this machine, and cache environments."""
