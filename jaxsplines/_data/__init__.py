"""What callers pass in: conversion, checks, the origin of x, and the flags of each series."""
