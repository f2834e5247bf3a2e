"""The kernels: functions of two points, with faster forms that compute a whole tile of K."""
