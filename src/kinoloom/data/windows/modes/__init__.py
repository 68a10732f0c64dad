"""The window modes. Any subclass of `WindowMode` with a `name`, in any module here, is a value of `windows`."""
