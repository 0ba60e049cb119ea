"""Losses, optimiser steps and the stages that take them."""
