"""What FFmpeg may open. A playlist can carry any extension, and would make it open other files and addresses."""

_VIDEO_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf"
_SOUND_FORMATS = "wav,w64,flac,mp3,aac,aiff,au,nistsphere,amr,caf"

VIDEO_OPTIONS = {"format_whitelist": _VIDEO_FORMATS, "protocol_whitelist": "none"}
SOUND_OPTIONS = VIDEO_OPTIONS | {"format_whitelist": f"{_SOUND_FORMATS},{_VIDEO_FORMATS}"}

CANCELLED = 0.02  # if mixing leaves less than this share of the energy, one channel is the other upside down
